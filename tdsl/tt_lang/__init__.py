"""A plan for a modeled device as a module in TT-Lang, Tenstorrent's kernel language."""

from tdsl.tt_lang.module import format_module

__all__ = ["format_module"]
