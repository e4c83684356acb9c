"""The machinery under the science: speed-ups, workers, stored results and the command."""
