import torch

import relalign as ra

ra.add_model("mine", like="mlp", search={"k": [4]})
ra.add_method("rbf", similarity=lambda z, a: torch.exp(-torch.cdist(z, a).square() / z.shape[1]))
