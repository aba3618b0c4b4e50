"""Tests that hold for more than one fleet."""
