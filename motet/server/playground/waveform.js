// Draws a track's loudness as bars. Those that have been played are darker.

const BAR = 3; // pixels
const PITCH = 5;

export function drawWaveform(canvas, track) {
  const { clientWidth: width, clientHeight: height } = canvas;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  const pen = canvas.getContext("2d");
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.fillStyle = getComputedStyle(canvas).color;
  const peaks = track?.peaks ?? [];
  const bars = Math.floor(width / PITCH);
  const loudest = peaks.reduce((a, b) => Math.max(a, b), 0.1);
  const played = track?.length ? (bars * track.position) / track.length : 0;
  for (let bar = 0; bar < bars; bar++) {
    const first = Math.floor((bar * peaks.length) / bars);
    const last = Math.ceil(((bar + 1) * peaks.length) / bars);
    const size = Math.max(BAR, (height * Math.max(...peaks.slice(first, last))) / loudest);
    pen.globalAlpha = bar < played ? 1 : 0.3;
    pen.beginPath();
    pen.roundRect(bar * PITCH, (height - size) / 2, BAR, size, BAR / 2);
    pen.fill();
  }
}
