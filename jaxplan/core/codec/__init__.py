"""What graphs' JSON and stores share in writing values exactly, and without pickle."""
