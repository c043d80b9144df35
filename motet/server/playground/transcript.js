// A take's text, with a mark on the word that is being played.

export class Transcript {
  #text;
  #words = []; // each with its span in the text, and its start and end in seconds
  #marked;

  constructor(text) {
    this.#text = text;
  }

  /** Add the server's times. Its words are spelt as in the text, and come in the text's order. */
  add(timestamps) {
    for (const { word, start_ms, end_ms } of timestamps) {
      const from = this.#text.indexOf(word, this.#words.at(-1)?.to ?? 0);
      if (from < 0) continue;
      this.#words.push({ from, to: from + word.length, start: start_ms / 1000, end: end_ms / 1000 });
    }
  }

  /** Write the text into `element`, and mark the word at `seconds`. With null, mark none. */
  show(element, seconds) {
    const word = (seconds === null ? null : this.#wordAt(seconds)) ?? null;
    if (word === this.#marked) return;
    this.#marked = word;
    if (!word) return element.replaceChildren(this.#text);
    const mark = document.createElement("mark");
    mark.textContent = this.#text.slice(word.from, word.to);
    element.replaceChildren(this.#text.slice(0, word.from), mark, this.#text.slice(word.to));
    element.scrollTop = mark.offsetTop - element.clientHeight / 3;
  }

  #wordAt(seconds) {
    return this.#words.find(({ start, end }) => start <= seconds && seconds < end);
  }
}
