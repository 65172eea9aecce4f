"""The same models on several devices: FSDP2 ranks and sampler replicas, as Ray actors."""
