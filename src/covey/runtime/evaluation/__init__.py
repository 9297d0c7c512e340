"""Evaluations: cases, their trials, and the verdict on each variant."""
