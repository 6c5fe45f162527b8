from nbreplay.kernels._jit import inline


@inline
def power(base: float, exponent: float) -> float:
    return base**exponent
