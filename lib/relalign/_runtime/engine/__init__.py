"""What happens around the training loop when many jobs train.

Before training: `checks`, `repeatable`, `options` and `device_checks` refuse bad jobs, and `devices` picks the device.
A run's name and files: `keys`, `store`, `run_files` and `checkpoints`.
Training, from the outside in: `job_queue`, `scheduling`, `parcels` and `workers`, `slices`, and `active_run`.
"""
