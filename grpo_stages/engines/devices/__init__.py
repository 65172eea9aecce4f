"""Where tensors live: the device, the precision, the ranks and offloading."""
