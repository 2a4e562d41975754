"""Claims 20 and 21: delays in a model that was trained without them.

Each is tested here on a shipped model, and shown beside a recorded run on a real one.
"""
