"""What users declare: ops, their inputs and shapes, and the files that hold them."""
