// What browsers have and the library of Debian 12's TypeScript lacks.

declare class DecompressionStream extends TransformStream<Uint8Array, Uint8Array> {
  constructor(format: "gzip");
}
