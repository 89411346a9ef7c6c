"""The cells that stand for the labels: choosing them, and the error that they leave."""
