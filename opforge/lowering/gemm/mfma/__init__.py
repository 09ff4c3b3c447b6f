"""AMD CDNA: buffer loads go through registers to LDS, and waves multiply with MFMA."""
