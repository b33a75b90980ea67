// Uses LND's tor module as a Lightning node does: it hosts a port, checks its health, dials a peer,
// and hosts the same address again after losing the control connection.
//
// It prints what it has done, and waits for a line on standard input while it is hosting.
package main

import (
	"bufio"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"time"

	"github.com/lightningnetwork/lnd/tor"
)

const peerPort = 9735

func must(step string, err error) {
	if err != nil {
		log.Fatalf("%s: %v", step, err)
	}
}

func main() {
	control := flag.String("control", "", "the control port's address")
	socks := flag.String("socks", "", "the SOCKS port's address")
	keyFile := flag.String("key", "", "where the service's key is kept")
	backend := flag.Int("backend", 0, "the local port to host")
	flag.Parse()
	input := bufio.NewScanner(os.Stdin)

	controller := tor.NewController(*control, "", "")
	must("start", controller.Start())
	service := tor.AddOnionConfig{
		Type:        tor.V3,
		VirtualPort: peerPort,
		TargetPorts: []int{*backend},
		Store:       tor.NewOnionFile(*keyFile, 0600, false, nil),
	}
	first, err := controller.AddOnion(service)
	must("add", err)
	must("health check", controller.CheckOnionService())
	fmt.Println("hosting", first.OnionService)

	input.Scan()
	peer, err := tor.Dial(input.Text(), *socks, true, false, 150*time.Second)
	must("dial", err)
	_, err = io.WriteString(peer, "GET / HTTP/1.0\r\n\r\n")
	must("write", err)
	answer, err := io.ReadAll(peer)
	must("read", err)
	fmt.Printf("the peer said %q\n", answer)

	// This is the health check's remedy. The service of the old connection may take a moment to go.
	must("reconnect", controller.Reconnect())
	second, err := controller.AddOnion(service)
	for deadline := time.Now().Add(time.Minute); err != nil && time.Now().Before(deadline); {
		time.Sleep(100 * time.Millisecond)
		second, err = controller.AddOnion(service)
	}
	must("add again", err)
	must("second health check", controller.CheckOnionService())
	fmt.Println("hosting again", second.OnionService)

	input.Scan()
	must("stop", controller.Stop())
}
