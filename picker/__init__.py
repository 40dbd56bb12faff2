"""A cache-aware endpoint picker for vLLM and SGLang.

The public interface is the commands, their settings, the log formats and the metrics. Every module
whose name starts with an underscore is private and can change in any release.
"""

__version__ = "0.3.0"
