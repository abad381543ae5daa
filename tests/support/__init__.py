"""What the end-to-end tests share: a launcher for the binary, and tiny checkpoints made with numpy alone."""
