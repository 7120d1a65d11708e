"""What the compiler did, as text, as a page and as measurements.

`Program` is the way in, and nothing here is public.
"""

from tdsl.inspector.colour import show
from tdsl.inspector.diff import format_diff
from tdsl.inspector.page import format_document, format_fragment
from tdsl.inspector.profiling import Profile, profile
from tdsl.inspector.report import format_report
from tdsl.inspector.summary import Summary, summarize

__all__ = [
    "Profile",
    "Summary",
    "format_diff",
    "format_document",
    "format_fragment",
    "format_report",
    "profile",
    "show",
    "summarize",
]
