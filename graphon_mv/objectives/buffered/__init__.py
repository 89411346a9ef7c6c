"""DR for every step of a long run, written into buffers that the run keeps."""
