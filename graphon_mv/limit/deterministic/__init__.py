"""What the engines without sampling share."""
