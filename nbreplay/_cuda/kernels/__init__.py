"""The code that runs on a GPU: plain functions, which `porting` prepares for it.

A kernel is a list of *phases*, and its first argument has a bit for each that is to run. A phase
shares its work among however many threads there are. So a small call runs all its phases in one
block with barriers between them, for the price of one launch, and a large call gives each large
phase a launch of its own. Threads meet nowhere else: there are no warp operations, and nothing
waits for another block.

A *ticket* is a number that the host never gives twice. Marks made with tickets need no clearing.
"""
