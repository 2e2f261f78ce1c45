"""Liquid's families."""
