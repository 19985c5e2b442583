"""A data format names an array's axes. All that layers need from it is where the channels are."""

import re


def get_channel_index(data_format: str) -> int:
    """Return 1 if the channels follow the batch axis, or -1 if they are last. Else ValueError.

    >>> get_channel_index("NCHW"), get_channel_index("NHWC"), get_channel_index("BTD")
    (1, -1, -1)
    """
    if re.fullmatch("channels_first|NC[^C]*", data_format):
        return 1
    if re.fullmatch("channels_last|N[^C]*C|(BT|TB)[^D]*D", data_format):
        return -1
    raise ValueError(
        f"The data format {data_format!r} doesn't put the channels second or last. Use "
        "'channels_first', 'channels_last', or name the axes as in 'NCHW', 'NHWC' or 'BTD'."
    )
