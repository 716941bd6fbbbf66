import subprocess

import torch
from torch.utils.data import DataLoader
from torchcodec.decoders import VideoDecoder
from witness import note, record

source = "testsrc=duration=2:size=64x48:rate=25"
subprocess.run(f"ffmpeg -v error -f lavfi -i {source} -c:v mpeg4 clip.mp4".split(), check=True)


class Clips:
    """Each worker opens its own decoder on first use, and keeps it."""

    decoder = None

    def __len__(self):
        return 48

    def __getitem__(self, index):
        if self.decoder is None:
            self.decoder = VideoDecoder("clip.mp4", num_ffmpeg_threads=1)
        return self.decoder.get_frames_in_range(index, index + 2).data, note(index)


torch.manual_seed(0)
loader = DataLoader(Clips(), 2, shuffle=True, num_workers=2)
for _ in range(2):
    for clips, indices in loader:
        record(clips.sum((2, 3, 4)), indices)
