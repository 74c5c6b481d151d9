"""Submit problems and follow their progress: from Python, or through the inbox."""
