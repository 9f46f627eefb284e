"""What holds for any tensor, or any nesting of them."""
