// One reply's audio: it plays while it grows, and can be paused, replayed and saved.

export const RATE = 24000;
const PREBUFFER = 0.06; // seconds between starting and sounding, to ride out uneven arrival
const LONGEST_PREBUFFER = 2;
const PEAK_SAMPLES = 240;

let context;

/** Call this in a click or a key press: only then do browsers allow sound. */
export function allowSound() {
  // At the audio's own rate the chunks join exactly; resampled one by one, they would click.
  context ??= new AudioContext({ sampleRate: RATE });
  context.resume();
}

export class Track {
  length = 0; // samples
  peaks = []; // of each PEAK_SAMPLES, from 0 to 1
  growing = true;
  #chunks = [];
  #prebuffer = PREBUFFER;
  #sources = new Set();
  #origin = null; // the context's clock, in samples, at our sample 0; null while paused
  #from = 0; // where playing began, or where it is paused

  get position() {
    if (this.#origin === null) return this.#from;
    const played = Math.round(context.currentTime * RATE) - this.#origin;
    return Math.max(this.#from, Math.min(played, this.length));
  }

  get playing() {
    return this.#origin !== null && (this.growing || this.position < this.length);
  }

  append(samples) {
    if (this.#origin !== null) {
      if (this.position >= this.length) {
        // It had run dry. From a slow server, a few long pauses sound better than many short ones.
        this.#begin(this.length, this.#prebuffer);
        this.#prebuffer = Math.min(3 * this.#prebuffer, LONGEST_PREBUFFER);
      }
      this.#schedule(samples, this.length);
    }
    this.#chunks.push(samples);
    for (const sample of samples) {
      const index = Math.floor(this.length++ / PEAK_SAMPLES);
      this.peaks[index] = Math.max(this.peaks[index] ?? 0, Math.abs(sample) / 32768);
    }
  }

  play(from) {
    allowSound();
    this.pause();
    this.#begin(from, PREBUFFER);
    let offset = 0;
    for (const chunk of this.#chunks) {
      const skip = Math.max(0, from - offset);
      if (skip < chunk.length) this.#schedule(chunk.subarray(skip), offset + skip);
      offset += chunk.length;
    }
  }

  pause() {
    this.#from = this.position;
    this.#origin = null;
    for (const source of this.#sources) source.stop();
  }

  seek(to) {
    if (this.playing) return this.play(to);
    this.pause();
    this.#from = to;
  }

  wav() {
    const size = this.length * 2;
    const format = [new Uint16Array([1, 1]), new Uint32Array([RATE, RATE * 2]), new Uint16Array([2, 16])];
    const field = (value) => new Uint32Array([value]);
    const header = ["RIFF", field(36 + size), "WAVEfmt ", field(16), ...format, "data", field(size)];
    return new Blob([...header, ...this.#chunks], { type: "audio/wav" });
  }

  #begin(from, prebuffer) {
    this.#from = from;
    this.#origin = Math.round((context.currentTime + prebuffer) * RATE) - from;
  }

  #schedule(samples, offset) {
    const buffer = new AudioBuffer({ length: samples.length, sampleRate: RATE });
    buffer.copyToChannel(Float32Array.from(samples, (sample) => sample / 32768), 0);
    const source = new AudioBufferSourceNode(context, { buffer });
    source.onended = () => this.#sources.delete(source);
    source.connect(context.destination);
    source.start((this.#origin + offset) / RATE);
    this.#sources.add(source);
  }
}
