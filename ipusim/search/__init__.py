"""The one search over options, which serves `tune`, the advice and `ipus="auto"`."""
