"""Fast paths: quicker ways to the very bits that the usual decoders and transforms give.

They run only in a node's workers, which replace a few functions of the libraries with them.

    hooks            the table of what is replaced
    switch           whether a path may run now, and switching off one that differs
    patches          whether a user has replaced a library's function

    decoded          decoded pixels in the node's cache, and which of them are worth keeping
    pillow_decoder   Pillow's JPEG and PNG decoders
    array_decoders   OpenCV's, torchvision's and torchcodec's image decoders
    video_decoder    torchcodec's frames

    pipeline         `Compose`, which gathers crops, a resize and flips into one step
    resize           that step, and `Image.resize`
    tables           `ToTensor`, `Normalize` and their like, as a table for each channel
    batches          sending a batch of such images as its bytes and that table
    machine_code     compiling `kernels` once for each machine, and calling them
"""
