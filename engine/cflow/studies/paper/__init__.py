"""Claims 1 to 9: the paper's eight, each against a control, and a comparison that it left out.

Each test measures, and hands its numbers to a rule that gives the verdict.
"""
