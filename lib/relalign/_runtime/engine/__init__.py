"""What happens around the training loop when many jobs train.

Before training: `checks`, `repeatable`, `options`, `optimizer_checks` and `device_checks` refuse bad jobs.
A run's name and files: `keys`, `store`, `run_files`, `checkpoints` and `optimizer_state`.
Training, from the outside in: `job_queue`, `scheduling`, `parcels` and `workers`, `slices`, and `active_run`.
Beside those: `devices` picks the device, `progress` draws the bar, and `units` scales a user's windows.
"""
