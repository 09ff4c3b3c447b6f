// The matrix instructions of CDNA, in software.
