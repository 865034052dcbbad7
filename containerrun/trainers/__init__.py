"""Knows what each training program prints, where it saves and how it resumes."""
