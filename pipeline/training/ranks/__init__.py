"""The update stage on several devices, with FSDP2."""
