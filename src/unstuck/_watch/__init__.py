"""Watches the workers of stock's own loaders and pools, and changes nothing that they do.

Each worker notes its work in a slot. The program reads that when a worker has died, and the
watchdog when one stands still. No thread of ours runs in the job.
"""
