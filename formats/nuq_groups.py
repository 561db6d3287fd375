from fxlathe.formats.nuq import GROUP, GROUP_BYTES, sfp_codes
from fxlathe.formats.panels import assemble_stream

__all__ = ["GROUP", "GROUP_BYTES", "assemble_stream", "sfp_codes"]
