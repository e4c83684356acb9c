"""Many small runs at once on one GPU: each is recorded as a CUDA graph and replayed on a stream of its own.

A training step of these models is thousands of tiny kernels, so launching them costs more than running them.
A graph launches a whole step with one call, and streams let the steps of different runs overlap.

From the outside in: `scheduler` shares out the streams, and a `lane` trains one run on one of them. A lane first
holds a `rehearsal`, and then records `graphs`. `setup` puts a job on the GPU, `settings` sets torch's switches, and
`failures` words its errors.
"""

import os

MAX_LANES = 32  # torch keeps this many streams

# CUDA reads this as it starts. By default, all streams would share eight connections to the card.
os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", str(MAX_LANES))
