// Finds the tokens behind a reply's text.
//
// The stream gives every token at once, but text later: a character may take several tokens, and the server holds
// back or drops line breaks and markers around reasoning. The text is what is shown, and tokens only annotate it.

export class Aligner {
  #decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  /** The tokens that hold the bytes of an unfinished character. */
  #open = [];
  /** What has been spelled but has not come as text, and the tokens of each of those characters. */
  #characters = [];
  #spellings = [];

  /** Takes an entry of `logprobs.content`. */
  add(token) {
    for (const byte of token.bytes) {
      const startsCharacter = (byte & 0xc0) !== 0x80;
      if (startsCharacter) this.#spell(this.#decoder.decode());
      if (this.#open.at(-1) !== token) this.#open.push(token);
      this.#spell(this.#decoder.decode(Uint8Array.of(byte), { stream: true }));
    }
  }

  /** Cuts newly arrived `text` into runs of `{text, tokens}`. A run that no token spells has none. */
  align(text) {
    // Backwards, because what the server dropped lies before what it sent.
    const runs = [];
    let before = this.#characters.length;
    let used = 0;
    for (const character of [...text].reverse()) {
      const place = before > 0 ? this.#characters.lastIndexOf(character, before - 1) : -1;
      const tokens = this.#spellings[place] ?? [];
      if (place >= 0) [before, used] = [place, used || place + 1];
      const next = runs.at(-1);
      if (next?.tokens.length === tokens.length && next.tokens[0] === tokens[0]) next.text = character + next.text;
      else runs.push({ text: character, tokens });
    }
    this.#characters.splice(0, used);
    this.#spellings.splice(0, used);
    return runs.reverse();
  }

  #spell(text) {
    if (!text) return;
    for (const character of text) {
      this.#characters.push(character);
      this.#spellings.push(this.#open);
    }
    this.#open = [];
  }
}
