"""What covey needs from the operating system and the interpreter."""
