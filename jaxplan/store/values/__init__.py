"""Python values and arrays as the bytes that a store keeps."""
