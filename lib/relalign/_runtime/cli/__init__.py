"""The `relalign` command: its flags, running notebooks, JupyterLab, merging and publishing."""
