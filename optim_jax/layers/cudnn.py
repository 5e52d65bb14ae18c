def kernel_for(*a):
    return None
