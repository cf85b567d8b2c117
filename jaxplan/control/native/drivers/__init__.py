"""What a kernel does around a loop's passes: sharing out lanes, reading them and writing them."""
