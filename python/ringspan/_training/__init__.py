"""What `ringspan.trainer` and `ringspan.trl` share."""
