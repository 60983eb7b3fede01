// Takes 150 MiB, or fails, in the way that its first argument names.
const { Worker } = require("worker_threads");

const ways = {
  main() {
    const held = [];
    while (held.length < 1500) held.push(new Array(12800).fill(0.5));
    console.log("finished");
  },
  thread: () => new Worker(__filename, { argv: ["main"] }),
  "too-long": () => new Array(2 ** 33),
};
ways[process.argv[2]]();
