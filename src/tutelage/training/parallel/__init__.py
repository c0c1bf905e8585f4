"""How the ranks hold a network and join their gradients: each of torch's and DeepSpeed's engines."""
