"""Where and how kernels run: devices, threads, compilation options and interrupts."""
