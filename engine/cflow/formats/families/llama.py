"""Llama, which the other families are described against. SmolLM2 is one."""

from cflow.formats.families.family import Family, bias_settings

FAMILY = Family(settings=bias_settings)
