"""Any torchsde model, between reflecting walls."""
