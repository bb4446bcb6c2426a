"""What the containers need before they start: passwords, certificates and access control lists."""
