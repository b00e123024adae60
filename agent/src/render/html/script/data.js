// The page's data, as the Rust files beside this folder write it. The scripts share one scope.
/* exported load */
"use strict";

/**
 * @typedef {object} Overview
 * @property {string} host
 * @property {[string, string][]} facts
 * @property {string[]} events
 * @property {{title: string, cells: [string, number | null][]}[]} columns
 * @property {Cgroup[]} cgroups The first is the whole, and each comes after its parent.
 * @property {Name[]} names
 * @property {string[]} percent_types
 * @property {number} hot
 * @property {number} warm
 * @property {[string, string[]][]} caveats
 * @property {string} tables
 */

/**
 * @typedef {object} Cgroup
 * @property {string} path
 * @property {string} name
 * @property {boolean} is_real
 * @property {string} pod
 * @property {number | null} parent
 * @property {(number | null)[]} profiles
 */

/**
 * @typedef {object} Name
 * @property {string} text
 * @property {string} object
 * @property {"user" | "kernel" | "unnamed" | "truncated"} kind
 */

/**
 * @typedef {object} Profile
 * @property {string} samples
 * @property {Cost[]} own
 * @property {Cost[]} inclusive
 * @property {Flame} flame
 * @property {Record<number, Annotation | undefined>} annotations
 */

/** @typedef {{name: number, function: number | null, share: string, hits: string}} Cost */

/**
 * @typedef {object} Flame
 * @property {(number | null)[]} name
 * @property {(number | null)[]} function
 * @property {boolean[]} is_inlined
 * @property {number[]} depth
 * @property {number[]} start
 * @property {number[]} width
 * @property {number[]} hits
 * @property {number[]} own_hits
 */

/** @typedef {{hits: string, shares: string[], branch: string | null}} Figures */

/**
 * @typedef {object} Annotation
 * @property {string[]} summaries
 * @property {Record<number, Figures | undefined>} rows
 * @property {Record<number, Figures | undefined>} lines
 */

/**
 * @typedef {object} Code
 * @property {string} name
 * @property {string} object
 * @property {string} why_no_code
 * @property {Instruction[]} rows
 * @property {{file: string, number: number, text: string}[]} lines
 */

/**
 * @typedef {object} Instruction
 * @property {string} offset
 * @property {string} text
 * @property {number | null} target
 * @property {boolean} is_target
 * @property {number | null} line
 * @property {{place: string, text: string, inlining: string | null} | null} heading
 */

/** @typedef {{overview: Overview, profile: Profile, code: Code}} Blocks */

/**
 * Unpacks one of the page's blocks.
 * @template {keyof Blocks} Kind
 * @param {Kind} kind
 * @param {number} [index]
 * @returns {Promise<Blocks[Kind]>}
 */
function load(kind, index) {
  const packed = atob(byId(index === undefined ? kind : `${kind}-${index}`).textContent || "");
  const bytes = new Uint8Array(packed.length).map((_, at) => packed.charCodeAt(at));
  const stream = new Response(bytes).body;
  return new Response(stream && stream.pipeThrough(new DecompressionStream("gzip"))).json();
}
