"""Makes Triton's interpreter agree with a GPU. A process that only compiles never imports this.

All of it works through Triton's private API, and is tested on 3.6, 3.8 and 3.9.
"""
