"""What replicas tell each other, so that they route like one."""
