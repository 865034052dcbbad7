"""Trainers: what each training program prints, saves and needs. The base class stands for any other."""
